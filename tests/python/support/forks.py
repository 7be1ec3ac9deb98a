"""Running programs in forks of an interpreter that has run their opening lines already.

Importing a framework takes most of a short program's time. An *opening* is the leading imports,
plain assignments and `millpond.install()`, up to the last import of a framework. Programs with the
same opening and environment share one interpreter, and each runs its other lines in a fork of that.
"""

import ast
import atexit
import os
import pickle
import signal
import socket
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor

FRAMEWORKS = {"torch", "cupy", "jax", "numba", "rmm", "cuda", "triton", "simulated_gpus"}
MOST_INTERPRETERS = 6
MOST_MESSAGE = 1 << 17

# It returns only in a fork, with the code to run. Without `freeze`, each fork would spend most of
# a second at its exit on copying the framework's objects to collect them. The program gets a new
# `__main__`, which is not frozen, so that its own objects are destroyed at exit as usual.
_SERVE = f"""
def _next_program():
    import gc, os, pickle, socket, sys
    del globals()["_next_program"]
    sys.stdout.flush()
    gc.freeze()
    with socket.socket(fileno=int(sys.argv.pop())) as tests:
        while True:
            tree, outputs, *_ = socket.recv_fds(tests, {MOST_MESSAGE}, 2)
            if not tree:
                os._exit(0)
            if (child := os.fork()) == 0:
                for number, output in enumerate(outputs, 1):
                    os.dup2(output, number)
                    os.close(output)
                main = sys.modules["__main__"] = type(sys)("__main__")
                vars(main).update(globals())
                return compile(pickle.loads(tree), "<string>", "exec"), vars(main)
            for output in outputs:
                os.close(output)
            tests.send(b"%d" % os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
exec(*_next_program())
"""


def _one_import_each(statements):
    for statement in statements:
        if isinstance(statement, ast.Import):
            yield from (ast.copy_location(ast.Import([one]), statement) for one in statement.names)
        else:
            yield statement


def _imported(statement):
    """The top package and the names that a statement imports."""
    if not isinstance(statement, ast.Import | ast.ImportFrom):
        return []
    names = [getattr(statement, "module", None), *(one.name for one in statement.names)]
    return [name.partition(".")[0] for name in names if name]


def _may_open(statement):
    if isinstance(statement, ast.Assign):
        return not any(isinstance(node, ast.Call) for node in ast.walk(statement))
    is_call = ast.unparse(statement).startswith(("millpond.install()", "sys.path.append("))
    return is_call or bool(_imported(statement))


def split(source):
    """The opening as text, and the rest as a tree that keeps its line numbers."""
    statements, end = list(_one_import_each(ast.parse(source).body)), 0
    for number, statement in enumerate(statements, 1):
        if not _may_open(statement):
            break
        if FRAMEWORKS.intersection(_imported(statement)):
            end = number
    opening, rest = statements[:end], statements[end:]
    # Standard modules among the last imports can wait, and then more programs open alike.
    for statement in reversed(opening.copy()):
        if not _imported(statement):
            break
        if _imported(statement)[0] in sys.stdlib_module_names:
            opening.remove(statement)
            rest.insert(0, statement)
    return "\n".join(map(ast.unparse, opening)), ast.Module(rest, [])


def _read(descriptor):
    with open(descriptor) as file:
        return file.read()


class _Interpreter:
    def __init__(self, opening, cwd, environment):
        self._socket, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        self._printed = [tempfile.TemporaryFile("w+") for _ in range(2)]  # noqa: SIM115
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-c", opening + _SERVE, str(theirs.fileno())],
                env=environment,
                cwd=cwd,
                stdin=subprocess.DEVNULL,
                stdout=self._printed[0],
                stderr=self._printed[1],
                pass_fds=[theirs.fileno()],
                start_new_session=True,
            )

    def run(self, tree):
        """The exit status and both outputs, with what the opening printed in front."""
        readers, writers = zip(os.pipe(), os.pipe(), strict=True)
        with ThreadPoolExecutor() as threads:
            outputs = threads.map(_read, readers)
            try:
                status = self._exit_status(tree, writers)
                outputs = list(outputs)
            except BaseException:  # Such as a test's timeout. Ending the fork ends the reads.
                self.end()
                raise
        for file in self._printed:
            file.seek(0)
        return status, *(file.read() + outputs.pop(0) for file in self._printed)

    def _exit_status(self, tree, writers):
        try:
            socket.send_fds(self._socket, [pickle.dumps(tree)], writers)
            return int(self._socket.recv(16) or self._process.wait())
        except ConnectionError:  # The opening has failed.
            return self._process.wait()
        finally:
            for writer in writers:
                os.close(writer)

    def has_ended(self):
        return self._process.poll() is not None

    def end(self):
        if not self.has_ended():
            os.killpg(self._process.pid, signal.SIGKILL)
            self._process.wait()
        for file in (self._socket, *self._printed):
            file.close()


_interpreters = {}  # The one that was used last comes last.


@atexit.register
def _end_all():
    while _interpreters:
        _interpreters.popitem()[1].end()


def run(source, cwd, environment):
    """As `python -c source`. Gives None if it imports no framework, since a fork saves nothing."""
    opening, rest = split(source)
    if not opening:
        return None
    environment = {key: environment[key] for key in environment.keys() - {"PYTEST_CURRENT_TEST"}}
    key = opening, cwd or os.getcwd(), frozenset(environment.items())
    interpreter = _interpreters.pop(key, None) or _Interpreter(opening, cwd, environment)
    result = subprocess.CompletedProcess(source, *interpreter.run(rest))
    if interpreter.has_ended():
        interpreter.end()
    else:
        _interpreters[key] = interpreter
    if len(_interpreters) > MOST_INTERPRETERS:
        _interpreters.pop(next(iter(_interpreters))).end()
    return result
