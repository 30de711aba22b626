"""A small shell that outlives a killed launcher, to end what its nodes started and remove its scratch."""

import contextlib
import subprocess
from collections.abc import Callable, Iterable, Iterator, Sequence

# Its input closes when the launcher ends, however that happens. The last line lists process groups.
_SCRIPT = """
trap '' INT TERM HUP
while read -r line; do groups=$line; done
for group in $groups; do kill -s KILL -- "-$group"; done
rm -rf -- "$@"
"""


@contextlib.contextmanager
def cleanup_after_exit(folders: Sequence[str]) -> Iterator[Callable[[Iterable[int]], None]]:
    """Gives a function that names the process groups to end."""
    command, silent = ["/bin/sh", "-c", _SCRIPT, "repertory-sweeper", *folders], subprocess.DEVNULL
    with subprocess.Popen(
        command, bufsize=0, stdin=subprocess.PIPE, stdout=silent, stderr=silent, start_new_session=True
    ) as shell:

        def watch(groups: Iterable[int]) -> None:
            assert shell.stdin is not None
            with contextlib.suppress(OSError):
                shell.stdin.write(f"{' '.join(map(str, groups))}\n".encode())

        try:
            yield watch
        finally:
            with contextlib.suppress(subprocess.TimeoutExpired):
                shell.communicate(timeout=2)
            shell.kill()  # A fork of the caller's may be holding its input open.
