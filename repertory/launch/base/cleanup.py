"""Cleans up even after SIGKILL: a small shell outlives the launcher, to end processes and remove folders."""

import contextlib
import subprocess
from collections.abc import Callable, Iterable, Iterator, Sequence

# The shell's input closes when the launcher ends, however that happens. The last line that it read by then
# lists the process groups to kill.
_SCRIPT = """
trap '' INT TERM HUP
while read -r line; do groups=$line; done
for group in $groups; do kill -s KILL -- "-$group"; done
rm -rf -- "$@"
"""


@contextlib.contextmanager
def cleanup_after_exit(folders: Sequence[str]) -> Iterator[Callable[[Iterable[int]], None]]:
    """Removes `folders` at the end. It yields a function that sets which process groups are killed then."""
    command, silent = ["/bin/sh", "-c", _SCRIPT, "repertory-cleanup", *folders], subprocess.DEVNULL
    with subprocess.Popen(
        command, bufsize=0, stdin=subprocess.PIPE, stdout=silent, stderr=silent, start_new_session=True
    ) as shell:

        def register_groups(groups: Iterable[int]) -> None:
            assert shell.stdin is not None
            with contextlib.suppress(OSError):
                shell.stdin.write(f"{' '.join(map(str, groups))}\n".encode())

        try:
            yield register_groups
        finally:
            with contextlib.suppress(subprocess.TimeoutExpired):
                shell.communicate(timeout=2)
            shell.kill()  # A process that the caller has forked may be holding the shell's input open.
