"""What the trainer's process does to a worker's result: it decodes, pins and copies."""

from collections.abc import Callable
from functools import partial

from headrace._core.decoder import BatchDecoder
from headrace._core.messages import Result, Uncollated
from headrace._core.stopwatch import DECODE, TRANSFER, Stopwatch
from headrace._pipeline.cuda import Pinning, Upload
from headrace._pipeline.plan import LoaderPlan
from headrace._pipeline.transfer import Transfer


class DeviceStage:
    """Call `start` for each result, and what it returns in the same order, on one thread."""

    def __init__(self, transfer: Transfer, decoder: BatchDecoder | None, watch: Stopwatch) -> None:
        self.watch = watch
        self.transfer = transfer
        self._decoder = decoder
        self.has_work = transfer.works_ahead or decoder is not None

    @classmethod
    def of(cls, plan: LoaderPlan, watch: Stopwatch) -> "DeviceStage":
        device, decoder = plan.device, plan.config.decoder
        transfer: Transfer
        if device is not None and device.type == "cuda":
            transfer = Upload(device)
        else:
            transfer = Pinning() if plan.pins else Transfer(device)
        if decoder and decoder.plan.in_stage:
            return cls(
                transfer, decoder.open_stage(transfer.device, transfer.send, transfer.keep), watch
            )
        return cls(transfer, None, watch)

    def start(self, result: Result) -> Callable[[], Result]:
        if result.error is not None or result.ended or result.is_blank:
            return lambda: result
        if self._decoder is None:
            return partial(self._finish, result, None)
        self.watch.enter(DECODE)
        return partial(self._finish, result, self._decoder.start(result))

    def close(self) -> None:
        self.transfer.close()
        if self._decoder:
            self._decoder.close()

    def _finish(self, result: Result, decode: Callable[[], Result] | None) -> Result:
        try:
            with self.transfer.side_stream() as ready:
                if decode:
                    self.watch.enter(DECODE)
                    result = decode()
                batch = result.batch
                self.watch.enter(TRANSFER)
                if not isinstance(batch, Uncollated):
                    batch = self.transfer.send(batch)
        except Exception as error:
            return result._replace(batch=None, error=error)
        return result._replace(batch=batch, ready=ready)
