"""Who may join: the server's own certificate authority, its invites and its devices."""
