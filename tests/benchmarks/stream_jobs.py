"""The jobs that `streams` measures: an ingestion, ours and in plain asyncio, and an agent."""

import asyncio
import json
import multiprocessing
import os
from array import array
from concurrent.futures import ProcessPoolExecutor
from contextlib import asynccontextmanager, contextmanager
from functools import cache, partial
from random import Random

import aiohttp
from aiohttp import web

import issue_runtime as issue

WINDOW, CPUS, CONNECTIONS, MAX_WAIT = 256, 2, 2, 0.5


# The provider: a server on loopback in a process of its own, which takes as long as it is told.


@cache
def _vector(width):
    random = Random(0)
    return json.dumps([round(random.uniform(-1, 1), 8) for _ in range(width)])


async def _answer(request):
    body = await request.json()
    await asyncio.sleep(body["seconds"])
    vectors = ",".join([_vector(body["width"])] * len(body["texts"]))
    return web.json_response(text=f"[{vectors}]", status=body["status"])


async def _serve(pipe):
    app = web.Application()
    app.router.add_post("/", _answer)
    runner = web.AppRunner(app)
    await runner.setup()
    await web.TCPSite(runner, "127.0.0.1", 0).start()
    pipe.send(f"http://127.0.0.1:{runner.addresses[0][1]}")
    await asyncio.to_thread(pipe.recv)
    await runner.cleanup()


def _run_server(pipe):
    asyncio.run(_serve(pipe))


@contextmanager
def provider():
    """Gives its URL."""
    ours, theirs = multiprocessing.Pipe()
    server = multiprocessing.get_context("spawn").Process(target=_run_server, args=(theirs,))
    server.start()
    try:
        yield ours.recv()
    finally:
        ours.send(None)
        server.join()


@asynccontextmanager
async def client(url, width=8):
    """Gives `call`, for a vector of `width` numbers per text. Without a URL, it uses no HTTP."""

    async def call(texts, seconds=0, status=200):
        if url is None:
            await asyncio.sleep(seconds)
            if status != 200:
                raise ConnectionError(status)
            return [[0.5] * width for _ in texts]
        body = {"texts": texts, "seconds": seconds, "status": status, "width": width}
        async with http.post("/", json=body, raise_for_status=True) as response:
            return await response.json()

    async with aiohttp.ClientSession(url, connector=aiohttp.TCPConnector(limit=0)) as http:
        yield call


# The ingestion. Each way yields a document's number once it is stored.


def documents(count):
    for number in range(count):
        yield number, f"Report {number}: " + "The port issues an op when it has a slot. " * 12


def parse(text):
    return " ".join(word.strip(".:").lower() for word in text.split())


@contextmanager
def open_store():
    with open(os.devnull, "wb") as file:
        yield lambda number, vector: file.write(array("f", [number, *vector]))


async def ours(source, embed_many, store, in_processes, size=64, observers=()):
    cpu, llm = issue.Port(CPUS, name="cpu"), issue.Port(CONNECTIONS, name="llm")
    disk = issue.Port(1, name="disk")

    def embed(ctx, texts):
        return embed_many(texts)

    batch = issue.Batch(embed, size=size, max_wait=MAX_WAIT)
    parse_text = issue.in_process(parse) if in_processes else lambda ctx, text: parse(text)

    def build(document):
        number, raw = document
        text = issue.op(lambda ctx: parse_text(ctx, raw), port=cpu, label="parse")
        vector = issue.op(batch, text, port=llm)
        return {"store": issue.op(lambda ctx, got: store(number, got), vector, port=disk)}

    async with issue.stream(source, build, window=WINDOW, observers=observers) as results:
        async for (number, _), outcome in results:
            outcome.raise_unless_succeeded()
            yield number


class Batcher:
    """What one writes by hand: a future for each text, and a call when it is full or late."""

    def __init__(self, embed_many, size, tasks):
        self.embed_many, self.size, self.tasks = embed_many, size, tasks
        self.connections = asyncio.Semaphore(CONNECTIONS)
        self.waiting, self.timer = [], None

    def embed(self, text):
        loop = asyncio.get_running_loop()
        self.waiting.append((text, future := loop.create_future()))
        if len(self.waiting) == 1:
            self.timer = loop.call_later(MAX_WAIT, self.flush)
        if len(self.waiting) == self.size:
            self.flush()
        return future

    def flush(self):
        self.timer.cancel()
        self.tasks.create_task(self.send(self.waiting))
        self.waiting = []

    async def send(self, batch):
        async with self.connections:
            results = await self.embed_many([text for text, _ in batch])
        for (_, future), vector in zip(batch, results, strict=True):
            future.set_result(vector)


async def plain(source, embed_many, store, in_processes, size=64):
    """A task for each document, with a window, a process pool and a batcher."""
    loop, done, in_hand = asyncio.get_running_loop(), asyncio.Queue(), 0

    async def ingest(number, raw):
        text = await loop.run_in_executor(pool, parse, raw) if in_processes else parse(raw)
        store(number, await batcher.embed(text))
        done.put_nowait(number)

    with ProcessPoolExecutor(CPUS, multiprocessing.get_context("spawn")) as pool:
        async with asyncio.TaskGroup() as tasks:
            batcher = Batcher(embed_many, size, tasks)
            for document in source:
                tasks.create_task(ingest(*document))
                in_hand += 1
                if in_hand == WINDOW:
                    yield await done.get()
                    in_hand -= 1
            for _ in range(in_hand):
                yield await done.get()


# The agent


async def agent(call, slots, per_second, seconds, seed, observers):
    """Sessions of 2 to 5 turns, of which a tenth go to a slower provider. Gives their times."""
    llm, spare = issue.Port(slots, name="llm"), issue.Port(4, name="spare")
    random, walls = Random(seed), []

    def ask(seconds, status, ctx):
        return call([], seconds, status)

    async def converse(turns, ctx):
        for seconds, status in turns:
            backup = issue.op(partial(ask, 2 * seconds, 200), port=spare, label="backup")
            reply = issue.op(partial(ask, seconds, status), port=llm, fallback=backup)
            (await issue.retire({"reply": reply}, observers=observers)).raise_unless_succeeded()

    async def session(turns):
        loop = issue.op(partial(converse, turns), port=issue.OPEN)
        outcome = await issue.retire({"loop": loop}, observers=observers)
        outcome.raise_unless_succeeded()
        walls.append(outcome.trace.wall_ns / 1e9)

    due = asyncio.get_running_loop().time()
    async with asyncio.TaskGroup() as tasks:
        for _ in range(round(per_second * seconds)):
            due += random.expovariate(per_second)
            await asyncio.sleep(due - asyncio.get_running_loop().time())
            turns = [
                (0.1 * random.lognormvariate(0, 0.4), 500 if random.random() < 0.1 else 200)
                for _ in range(random.randint(2, 5))
            ]
            tasks.create_task(session(turns))
    return walls
