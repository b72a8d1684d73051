"""The coordinator on real time and real sockets."""
