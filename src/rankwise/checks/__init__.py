"""The checks for mistakes that raise no error by themselves, and only make the results wrong."""
