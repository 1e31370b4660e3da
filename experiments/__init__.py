"""The experiments that ship with inferlab."""
