"""Bytes and values in and out. No sockets and no clock."""
