"""Following what the learner publishes."""

from repertory.core.chunk import Tree
from repertory.core.replay import messages
from repertory.core.replay.messages import ParameterHeader
from repertory.core.replay.service import Client, Status
from repertory.core.storage.trees import TreeLayout


class Subscriber:
    """Fetches the learner's notice and parameters when they have changed."""

    def __init__(self, client: Client, layout: TreeLayout) -> None:
        self._client, self._layout = client, layout
        self._published = 0
        self._params: Tree = None
        self.notice: ParameterHeader | None = None
        self.payload = b""

    def refresh(self) -> Status:
        status = self._client.status()
        if status.published != self._published:
            self._published = status.published
            header, self.payload = messages.decode(self._client.latest())
            self.notice, self._params = ParameterHeader(**header), None
        return status

    @property
    def params(self) -> Tree:
        if self._params is None:
            self._params = self._layout.from_bytes(self.payload)
        return self._params
