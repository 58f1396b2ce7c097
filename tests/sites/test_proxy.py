"""A site reaches the coordinator through the test's own proxy, which alone knows the hub's name."""

import os
import select
import socket
import socketserver
import threading
from contextlib import contextmanager

import cutlayer
from tests.sites.fixtures import small


@contextmanager
def proxy_to(port):
    asked = []

    class Tunnel(socketserver.StreamRequestHandler):
        def handle(self):
            asked.append(self.rfile.readline().split()[1].decode())
            while self.rfile.readline().strip():
                pass
            with socket.create_connection(("127.0.0.1", port)) as hub:
                self.wfile.write(b"HTTP/1.1 200 OK\r\n\r\n")
                other = {hub: self.connection, self.connection: hub}
                while data := (ready := select.select(list(other), [], [])[0][0]).recv(65536):
                    other[ready].sendall(data)

    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), Tunnel) as server:
        server.daemon_threads, server.handle_error = True, lambda *_: None
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_address[1]}", asked
        server.shutdown()


def test_a_proxy_named_in_capitals_is_used_and_trust_is_still_checked():
    with small({}, {"ana": 20}) as parties:
        cutlayer.keys("keys", host="hub.test")
        port = int(parties.address.rpartition(":")[2])
        with proxy_to(port) as (url, asked):

            def behind_it():
                for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
                    del os.environ[name]
                os.environ |= {"HTTPS_PROXY": url, "GRPC_VERBOSITY": "NONE"}

            coordinator = parties.serve()
            coordinator.says("Listening")
            wrong = parties.join("ana", address=f"other.test:{port}", prepare=behind_it)
            assert wrong.status() == 1 and "certificate for another host" in wrong.log
            parties.join("ana", address=f"hub.test:{port}", prepare=behind_it).succeeds()
            coordinator.succeeds()
    assert asked[-1] == f"hub.test:{port}"
