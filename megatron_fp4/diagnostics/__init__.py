"""Gap statistics, alignment and readiness."""
