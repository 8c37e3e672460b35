"""What every layer shares: errors, setting checks, random streams and flat parameter vectors."""
