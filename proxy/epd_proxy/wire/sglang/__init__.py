"""What only SGLang's servers take and answer."""
