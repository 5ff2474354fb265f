"""The scheduler on modelled workers, in virtual time, with everything drawn from one seed."""
