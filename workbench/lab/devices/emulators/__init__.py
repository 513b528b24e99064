"""ARM and Hexagon code under QEMU."""
