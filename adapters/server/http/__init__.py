"""HTTP handling that all protocols share: authentication, admission, bodies and streams."""
