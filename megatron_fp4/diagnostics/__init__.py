"""The `align` and `doctor` commands. Training and export import nothing from here."""
