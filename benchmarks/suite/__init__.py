"""Fourteen unlike fleets, on which the default method is measured against tuned rivals."""
