"""The peer in serve.py: a plain FastAPI and timm handler.  usage: peer_serve.py BEST.PTH THREADS"""

import sys
from pathlib import Path

import torch
import uvicorn
from fastapi import FastAPI, UploadFile
from peer_infer import Peer
from PIL import Image

from quickvit.serve.command import listen

app, peer = FastAPI(), Peer(Path(sys.argv[1]))
torch.set_num_threads(int(sys.argv[2]))


@app.post("/predict")
def predict(file: UploadFile) -> dict[str, list[float]]:
    return {"probabilities": peer.score(peer.transform(Image.open(file.file).convert("RGB"))[None])[0]}


listener = listen("127.0.0.1", 0)
print(f"http://127.0.0.1:{listener.getsockname()[1]}/", flush=True)
uvicorn.Server(uvicorn.Config(app, log_level="error")).run([listener])
