"""Observers that record a run as OpenTelemetry spans or as an HTML report."""
