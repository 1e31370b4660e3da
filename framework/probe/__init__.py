"""`inferlab probe`: measures a server from outside, and fits a profile to it."""
