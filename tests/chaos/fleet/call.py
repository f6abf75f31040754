"""The provider's commands: `call.py SOCKET start|list|stop ARGUMENTS`. The cloud does the rest."""

import marshal  # json would double the time that this takes
import os
import socket
import sys

variables = {name: value for name, value in os.environ.items() if name.startswith("COORDINATOR_")}
with socket.socket(socket.AF_UNIX) as cloud:
    cloud.connect(sys.argv[1])
    cloud.sendall(marshal.dumps((sys.argv[2:], variables)))
    cloud.shutdown(socket.SHUT_WR)
    error, output = marshal.loads(cloud.makefile("rb").read())
print(output)
sys.exit(error)
