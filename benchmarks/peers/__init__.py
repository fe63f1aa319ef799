"""The systems that dynens is compared with, grouped so that a suite imports only the libraries it needs."""
