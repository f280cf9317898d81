"""The setup functions of the peer libraries, each using its fastest documented API."""
