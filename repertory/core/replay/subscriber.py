"""How actors and the evaluator receive the parameters that the learner publishes."""

from collections.abc import Callable

from repertory.core.chunk import Tree
from repertory.core.replay import messages
from repertory.core.replay.messages import ParameterHeader
from repertory.data.replay.service import Client, Status


class Subscriber:
    """Holds the learner's latest header and parameters. `header` is None until the learner has published."""

    def __init__(self, client: Client, decode: Callable[[bytes], Tree]) -> None:
        self._client, self._decode = client, decode
        self._published = 0
        self._params: Tree = None
        self.header: ParameterHeader | None = None
        self.payload = b""

    def refresh(self) -> Status:
        """Fetches the published message if it has changed, and returns the service's status."""
        status = self._client.status()
        if status.published != self._published:
            fields, self.payload = messages.decode(self._client.latest())
            self.header, self._params = ParameterHeader(**fields), None
            self._published = status.published  # This comes last, so that a failed fetch is tried again.
        return status

    @property
    def params(self) -> Tree:
        """The latest parameters as a tree, decoded on first use."""
        if self._params is None:
            self._params = self._decode(self.payload)
        return self._params
