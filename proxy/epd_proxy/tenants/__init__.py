"""Who a request belongs to, what that team may use, and whose turn it is. None of it does I/O."""
