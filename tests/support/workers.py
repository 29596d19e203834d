"""Drives the async client of the worker from a plain test. The event loop runs only inside these calls."""

import asyncio

from localspec.engine.worker.client import Call


class Driver:
    def __init__(self, client):
        self.client, self._runner = client, asyncio.Runner()
        self.run = self._runner.run

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.client.close()
        self._runner.close()

    @property
    def pid(self):
        return self.client.pid

    def load(self):
        return self.run(self.client.load())

    def reply(self, request, on_event=lambda _: False):
        """Its Finished. The reply is aborted once `on_event` returns true."""
        stop = asyncio.Event()
        return self.run(self.client.generate(request, lambda event: on_event(event) and stop.set(), stop))

    def submit(self, body):
        """The call, whose `outputs` fill as the loop runs."""
        outputs = []
        self.client.submit(call := Call(body, outputs.append))
        call.outputs = outputs
        return call

    def until(self, condition):
        async def wait():
            async with asyncio.timeout(120):
                while not condition():
                    await asyncio.sleep(0.005)

        self.run(wait())

    def last_output(self, call):
        self.until(lambda: call.state in ("over", "unsent"))
        return call.outputs[-1]
