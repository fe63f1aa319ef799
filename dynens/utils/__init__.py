"""General-purpose utilities. They import no other part of dynens."""

VERSION = "0.2.0"
