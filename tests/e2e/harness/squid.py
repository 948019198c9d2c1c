"""Squid as a company's proxy, with the port rules of its stock configuration."""

import os
import shutil
import tempfile
from contextlib import ExitStack
from pathlib import Path

from harness.process import Arg, Process, free_port

CHECK_LOGIN = """
while read -r line; do [ "$line" = "gateway open-sesame" ] && echo OK || echo ERR; done
"""


class Squid:
    """Wants the login gateway:open-sesame, and knows `hosts` as names of loopback."""

    def __init__(
        self, stack: ExitStack, folder: Path, connect_ports: str = "443", hosts: str = "localhost"
    ) -> None:
        # Squid gives up root, so it needs a folder that anyone can use.
        home = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="squid-")))
        home.chmod(0o777)
        self.address = f"127.0.0.1:{free_port()}"
        self.log = home / "access.log"
        (home / "login").write_text(CHECK_LOGIN)
        (home / "hosts").write_text(f"127.0.0.1 {hosts}\n")
        (home / "squid.conf").write_text(f"""
            http_port {self.address}
            acl SSL_ports port {connect_ports}
            acl Safe_ports port 80 443 1025-65535
            http_access deny !Safe_ports
            http_access deny CONNECT !SSL_ports
            auth_param basic program {shutil.which("sh")} {home}/login
            acl known proxy_auth REQUIRED
            http_access allow known
            http_access deny all
            access_log stdio:{self.log}
            cache_log {home}/cache.log
            hosts_file {home}/hosts
            pid_filename none
            visible_hostname parent.corp.test
            dns_nameservers 127.0.0.1
            pinger_enable off
            max_filedescriptors 1024
            shutdown_lifetime 0 seconds
        """)
        self._folder = folder / "squid"
        self._folder.mkdir()
        name = f"test{os.getpid()}"
        argv: list[Arg] = ["squid", "-N", "-d1", "-n", name, "-f", home / "squid.conf"]
        self.process = stack.enter_context(Process(argv, self._folder))
        self.process.expect("Accepting HTTP Socket connections")

    def flags(self, password: str = "open-sesame") -> list[Arg]:
        """The flags that send a gateway through this proxy."""
        (self._folder / "password").write_text(f"{password}\n")
        url = f"--parent-proxy=http://gateway@{self.address}"
        return [url, "--parent-proxy-password-file", self._folder / "password"]
