"""What workers have to do, what they have cached, and how fast they are. None of it does I/O."""
