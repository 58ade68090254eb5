"""The peers of the recurrent ops, which have a kernel of their own for each kind of step."""
