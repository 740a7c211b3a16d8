"""What the trainer's process does to a worker's result: decoding, transfer, a late collation."""

from collections.abc import Callable
from functools import partial
from time import perf_counter
from typing import TYPE_CHECKING, Any

from headrace._engine.transfer import Transfer
from headrace._messages import Failure, Result, Uncollated

if TYPE_CHECKING:
    from headrace._decode.stage import DecodeStage


class Finisher:
    """Call `start` for each result, and what it returns in the same order, on one thread."""

    def __init__(self, transfer: Transfer, decoder: "DecodeStage | None") -> None:
        self.transfer = transfer
        self._decoder = decoder
        self.has_work = transfer.works_ahead or decoder is not None

    def start(self, result: Result) -> Callable[[], Result]:
        if result.error is not None or result.ended or result.is_blank:
            return lambda: result
        began = perf_counter()
        decode = None
        if self._decoder and isinstance(result.batch, Uncollated):
            decode = self._decoder.start(result.batch)
        return partial(self._finish, result, decode, perf_counter() - began)

    def close(self) -> None:
        if self._decoder:
            self._decoder.close()

    def _finish(
        self,
        result: Result,
        decode: Callable[[], tuple[Any, int, list[Failure]]] | None,
        decode_seconds: float,
    ) -> Result:
        batch, size, tolerated = result.batch, result.size, result.tolerated
        began = perf_counter()
        try:
            with self.transfer.side_stream():
                if decode:
                    batch, size, undecodable = decode()
                    tolerated = (*tolerated, *undecodable)
                decoded = perf_counter()
                if not isinstance(batch, Uncollated):
                    batch = self.transfer.send(batch)
        except Exception as error:
            return result._replace(batch=None, error=error)
        finally:
            if self._decoder:
                self._decoder.release()
        staged = decode_seconds + decoded - began, perf_counter() - decoded
        return result._replace(batch=batch, size=size, tolerated=tolerated, staged=staged)
