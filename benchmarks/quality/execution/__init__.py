"""Running attempts: their cache keys, journal records and timing."""
