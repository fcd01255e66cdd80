"""A simulated Raspberry Pi 3B+ core: QEMU with a timing model of the Cortex-A53."""
