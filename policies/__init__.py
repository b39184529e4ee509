"""Pure decisions from frozen values to frozen values: no I/O, no clock."""
