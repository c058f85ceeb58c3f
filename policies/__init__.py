"""The shipped policies. This file makes the folder part of the wheel, as `driftgate.core.policies`."""
