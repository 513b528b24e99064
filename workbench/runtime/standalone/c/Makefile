# For another CPU, name its compiler: make CC=aarch64-linux-gnu-gcc
CFLAGS ?= -O2 -Wall -Wextra

example: example.c workbench.c workbench.h
	$(CC) $(CFLAGS) -o $@ example.c workbench.c -ldl -lm -pthread
