"""A TCP relay that tampers with what a server sends."""

import contextlib
import socket
import threading


@contextlib.contextmanager
def relay(port, tamper):
    """Gives its address. `tamper` gets each chunk and how many bytes came before it, and gives what to pass on."""

    def pump(source, target, change):
        passed = 0
        with contextlib.suppress(OSError), source:
            while chunk := source.recv(2**16):
                target.sendall(change(chunk, passed))
                passed += len(chunk)

    def accept():
        with contextlib.suppress(OSError):
            while True:
                near, far = listener.accept()[0], socket.create_connection(("127.0.0.1", port))
                for arguments in [(near, far, lambda chunk, _: chunk), (far, near, tamper)]:
                    threading.Thread(target=pump, args=arguments, daemon=True).start()

    with socket.create_server(("127.0.0.1", 0)) as listener:
        threading.Thread(target=accept, daemon=True).start()
        yield f"127.0.0.1:{listener.getsockname()[1]}"
