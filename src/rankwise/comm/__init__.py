"""How bytes move: communicators, the header protocol, the algorithms, and the gloo transport."""
