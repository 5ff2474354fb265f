"""The status page: what it is told of workers and requests, its verdict, and its charts."""
