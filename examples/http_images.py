"""Reads images over HTTP from a slow server, with torch's loader and with an async dataset.

python examples/http_images.py

The example starts the server itself, on this machine, and adds a delay to every answer.
"""

import argparse
import asyncio
import io
import multiprocessing
import time
import urllib.request
from multiprocessing.connection import Connection

import torch
from PIL import Image
from torch.utils.data import Dataset
from torchvision import transforms

import headrace

HOST = "127.0.0.1"
TRANSFORM = transforms.Compose([transforms.CenterCrop(64), transforms.ToTensor()])


def serve(delay: float, port_out: Connection) -> None:
    picture = Image.effect_mandelbrot((128, 96), (-2, -1, 1, 1), 50).convert("RGB")
    files = [io.BytesIO() for _ in range(36)]
    for number, file in enumerate(files):
        picture.rotate(10 * number).save(file, "JPEG")

    async def answer(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        request = await reader.readuntil(b"\r\n\r\n")
        body = files[int(request.split()[1][1:]) % len(files)].getvalue()
        await asyncio.sleep(delay)
        writer.write(b"HTTP/1.0 200 OK\r\nContent-Length: %d\r\n\r\n%b" % (len(body), body))
        writer.close()

    async def run() -> None:
        server = await asyncio.start_server(answer, HOST, 0, backlog=1024)
        port_out.send(server.sockets[0].getsockname()[1])
        await server.serve_forever()

    asyncio.run(run())


class Remote(Dataset):
    def __init__(self, port: int, length: int) -> None:
        self.port, self.length = port, length

    def __len__(self) -> int:
        return self.length


class Blocking(Remote):
    def __getitem__(self, index: int) -> torch.Tensor:
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with direct.open(f"http://{HOST}:{self.port}/{index}") as response:
            return TRANSFORM(Image.open(response).convert("RGB"))


class Awaiting(Remote):
    async def __getitem__(self, index: int) -> bytes:
        # With a real store, use its own async client here.
        reader, writer = await asyncio.open_connection(HOST, self.port)
        try:
            writer.write(b"GET /%d HTTP/1.0\r\n\r\n" % index)
            await reader.readuntil(b"\r\n\r\n")
            return await reader.read()
        finally:
            writer.close()


def timed(name: str, loader: torch.utils.data.DataLoader) -> torch.Tensor:
    began = time.perf_counter()
    images = torch.cat(list(loader))
    print(f"{name:<9}{len(images) / (time.perf_counter() - began):>7.0f} images/s")
    return images


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--images", type=int, default=512)
    parser.add_argument("--delay", type=float, default=0.02, help="seconds for each answer")
    arguments = parser.parse_args()

    port_in, port_out = multiprocessing.Pipe(duplex=False)
    server = multiprocessing.Process(target=serve, args=(arguments.delay, port_out), daemon=True)
    server.start()
    port_out.close()
    where = port_in.recv(), arguments.images

    theirs = torch.utils.data.DataLoader(Blocking(*where), batch_size=32, num_workers=2)
    ours = headrace.DataLoader(
        Awaiting(*where), batch_size=32, num_workers=2, item_concurrency=64, decode=TRANSFORM
    )
    same = torch.allclose(timed("torch", theirs), timed("headrace", ours), atol=1e-6)
    print(f"the same images: {same}")


if __name__ == "__main__":
    main()
