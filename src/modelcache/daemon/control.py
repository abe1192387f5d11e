from collections.abc import Callable

import trio


async def serve(worker: object, on_listening: Callable[[], None]) -> None:
    on_listening()
    await trio.sleep_forever()
