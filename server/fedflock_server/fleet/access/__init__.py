"""Access control: the server's certificate authority, its invites and its enrolled devices."""
