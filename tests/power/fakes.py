"""Power hardware, faked at its outer edge: sysfs, vcgencmd, an I2C bus and PiSugar's daemon."""

import errno
import os
import socketserver
import threading
from contextlib import contextmanager, nullcontext, suppress
from functools import reduce
from operator import xor


class FakeSysfs:
    """A directory to use as `power.sysfs`. Files change atomically, as the kernel's do."""

    def __init__(self, root):
        self.root = root
        root.mkdir(parents=True, exist_ok=True)

    def write(self, directory, **files):
        (self.root / directory).mkdir(parents=True, exist_ok=True)
        for name, value in files.items():
            temporary = self.root / directory / ".partial"
            temporary.write_text(f"{value}\n")
            temporary.replace(temporary.with_name(name))

    def set_board(self, model="Raspberry Pi 3 Model B Plus Rev 1.3"):
        self.write("firmware/devicetree/base", model=f"{model}\0")

    def set_temperature(self, celsius):
        self.write("class/thermal/thermal_zone0", type="cpu-thermal", temp=round(celsius * 1000))

    def set_under_voltage(self, is_low):
        self.write("class/hwmon/hwmon1", name="rpi_volt", in0_lcrit_alarm=int(is_low))

    def set_battery(self, percent, status="Discharging", **files):
        self.write(
            "class/power_supply/BAT0", status=status, capacity=percent, type="Battery", **files
        )

    def set_monitor(self, volts, amps):
        self.write(
            "class/hwmon/hwmon2",
            in1_input=round(volts * 1e3),
            curr1_input=round(amps * 1e3),
            power1_input=round(abs(volts * amps) * 1e6),
            name="ina219",
        )


class FakeVcgencmd:
    """A `vcgencmd` in PATH. Like the real one, it prints its errors on stdout."""

    def __init__(self, directory, monkeypatch):
        self._directory = directory
        directory.mkdir()
        (directory / "calls").touch()
        program = directory / "vcgencmd"
        program.write_text(
            f'#!/bin/sh\ncd "{directory}"\necho "$1" >> calls\ncat "$1" && exit 0\n'
            "echo 'error=1 error_msg=\"Command not registered\"'\nexit 1\n"
        )
        program.chmod(0o755)
        monkeypatch.setenv("PATH", f"{directory}{os.pathsep}{os.environ['PATH']}")

    def set_reply(self, command, output):
        (self._directory / command).write_bytes(f"{output}\n".encode("latin-1"))

    def set_flags(self, bits):
        self.set_reply("get_throttled", f"throttled={bits:#x}")

    def deny_access(self):
        (self._directory / "vcgencmd").write_text(
            '#!/bin/sh\necho "Can\'t open device file: /dev/vcio_gencmd"\nexit 255\n'
        )

    def count_calls(self, command):
        return (self._directory / "calls").read_text().split().count(command)


class FakeBus:
    """An I2C bus; pass `open` to `Sensors`. Set `error` to an errno, or clear `responsive`."""

    def __init__(self):
        self.registers = {}
        self.error = None
        self.responsive = threading.Event()
        self.responsive.set()

    def open(self, number):
        return nullcontext(self)

    def read_i2c_block_data(self, address, register, length):
        self.responsive.wait()
        if self.error or (address, register) not in self.registers:
            raise OSError(self.error or errno.EIO, "I2C")
        return list(self.registers[address, register][:length])

    def set_ina219(self, volts, amps, address=0x42, shunt_ohms=0.1):
        self.registers[address, 1] = round(amps * shunt_ohms / 10e-6).to_bytes(2, signed=True)
        self.registers[address, 2] = (round(volts / 0.004) << 3 | 2).to_bytes(2)

    def set_pijuice(self, register, value, length=1):
        data = value.to_bytes(length, "little")
        self.registers[0x14, register] = data + bytes([reduce(xor, data, 0xFF)])


@contextmanager
def serve_pisugar(replies, connections=None):
    """Yield the loopback port of a daemon that answers each command with `replies[command]`.

    Each accepted socket is appended to `connections`.
    """

    class Handler(socketserver.StreamRequestHandler):
        def handle(self):
            if connections is not None:
                connections.append(self.connection)
            with suppress(OSError):
                for line in self.rfile:
                    reply = replies.get(line.decode().strip(), "Invalid request.\nUsage: get ...")
                    self.wfile.write(f"{reply}\n".encode())

    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), Handler) as server:
        server.daemon_threads = True  # Otherwise closing it blocks while a client is connected.
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server.server_address[1]
        finally:
            server.shutdown()
