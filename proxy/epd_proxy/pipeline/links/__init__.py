"""Links: how prefill and decode workers are spoken to, in the protocol that the client used."""
