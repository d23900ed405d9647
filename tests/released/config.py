"""Every setting and its default. Edit this file, or pass any setting as a flag: `--batch-size 32`.

Later wins: this file, `--preset NAME`, `--config FILE`, flags.
"""

# ---- Data
data_dir = "data"  # holds train/<class>/ and val/<class>/, or just <class>/
val_fraction = 0.1  # share of each class held out when there is no val folder
rebalance = False  # draw every class equally often
cache_dir = None  # where decoded photos are kept; None is ~/.cache/quickvit
cache_gb = 20.0  # the most that the cache may hold; a larger set streams from its files

# ---- Model
model = "tiny"  # tiny, small or base
pretrained = None  # a Hugging Face id, a local folder or file, or a best.pth; it brings its own architecture
image_size = 224  # in pixels, a multiple of the patch size; None is grid_size patches
grid_size = 14  # patches along each side when image_size is None
stem = None  # patch cuts the image into squares; conv runs convolutions first, and learns sooner; None is patch
patch_size = None  # None takes it from the model: 16 for tiny, small and base
embed_dim = None  # None takes it from the model: 192, 384, 768
depth = None  # None takes it from the model: 12
num_heads = None  # None takes it from the model: 3, 6, 12
positions = "waves"  # how the position embeddings start: as waves (sin-cos), or random
position_std = 0.2  # the standard deviation that they start with

# ---- Fewer patches (docs/faster.md)
router = None  # gumbel or ste learn which patches to keep; random is their control
keep_ratio = 0.5  # share of the patches that a router keeps
router_lr = 3e-4  # the router and the decoder below start from nothing, so they have their own peak lr
mae_weight = 0.0  # of a loss for redrawing the patches that the router dropped; 1.0 is usual, and it falls to a tenth
router_epochs = 0  # first teach the router alone, for this long, to pick what the teacher attends to; 5 is usual
teacher = None  # given like pretrained; None is pretrained itself
merge_tokens = 0  # each block merges this many tokens into their closest matches; 13 suits 196 patches
prune_keep = 1.0  # three blocks each keep this share of the tokens, those that CLS attends to most; 0.7 is usual

# ---- What the model sees
min_crop_area = 0.7  # training crops cover between this share of the photo and all of it
flip = True  # mirror half of the training photos; turn it off if left and right matter
jitter = 0.2  # brightness, contrast and saturation each vary by up to this share
crop_fraction = 0.875  # validation and inference see this much of the shorter side, centred
grayscale = False  # take the colour out, in inference too
drop_rows_from = None  # make images this large, then drop rows and columns down to image_size; None resizes smoothly

# ---- Training
epochs = 50
batch_size = 64  # photos at a time on each GPU
accumulation_steps = 1  # batches added up for each update
optimizer = "adamw"  # or muon, for the hidden matrices, with AdamW for the rest
lr = 3e-4  # the peak learning rate; None suits it to the pretrained weights
warmup_fraction = 0.1  # share of the updates over which the lr climbs, before its cosine fall
hold_fraction = 0.0  # share of the updates for which it stays at its peak in between
start_scale = 1.0  # training begins on images this share of image_size, and grows them twice, which saves time
weight_decay = 0.05  # on weight matrices only
max_grad_norm = 1.0  # gradients are clipped to this; None does not clip
label_smoothing = 0.1
dropout = 0.0  # on the embeddings, the attention weights and the MLP
drop_path = 0.0  # chance that a photo skips a branch of the last block; earlier blocks skip less
patch_dropout = 0.0  # share of each training photo's patches that the trained blocks skip, which saves time
seed = 0

# ---- Fine-tuning
linear_fit = False  # first fit the head alone on the frozen backbone, as epoch 0
frozen_fraction = 0.0  # share of the blocks, counted from the input, that is not trained

# ---- This machine and this run
output_dir = "weights"
device = "auto"  # auto takes cuda, else mps, else cpu
precision = "auto"  # fp32, bf16 or fp16; auto takes bf16 where the hardware has it, else fp16 on cuda, else fp32
compile = "auto"  # on or off; auto compiles on cuda when the run is long enough to repay it
workers = None  # processes that decode photos; None is one a core
save_minutes = 10.0  # last.pth is saved this often, and after each epoch
tensorboard = False  # also log to output_dir/tensorboard

presets = {
    # The classic recipe from scratch, kept as a baseline.
    "reference": dict(
        model="tiny",
        pretrained=None,
        image_size=224,
        stem="patch",
        positions="random",
        position_std=1.0,
        min_crop_area=0.7,
        jitter=0.2,
        epochs=50,
        batch_size=64,
        optimizer="adamw",
        lr=3e-4,
        warmup_fraction=0.1,
        hold_fraction=0.0,
        start_scale=1.0,
        weight_decay=0.05,
        max_grad_norm=None,
        label_smoothing=0.1,
        dropout=0.1,
    ),
    # The quickest way that we know to a good model from scratch (docs/training.md).
    "speedrun": dict(
        pretrained=None,
        image_size=64,
        stem="conv",
        patch_size=16,
        embed_dim=128,
        depth=6,
        num_heads=4,
        min_crop_area=0.5,
        jitter=0.0,
        epochs=15,
        batch_size=64,
        optimizer="muon",
        lr=3e-3,
        warmup_fraction=0.05,
        hold_fraction=0.4,
        start_scale=0.7,
    ),
    # A frozen backbone and a head fitted in seconds: the choice for a laptop.
    "probe": dict(
        pretrained="timm/vit_small_patch14_dinov2.lvd142m",
        image_size=None,
        grid_size=14,
        val_fraction=0.2,
        linear_fit=True,
        epochs=0,
    ),
    # Starts where probe ends, then trains the backbone briefly.
    "finetune": dict(
        pretrained="timm/vit_small_patch14_dinov2.lvd142m",
        image_size=None,
        grid_size=14,
        val_fraction=0.2,
        linear_fit=True,
        epochs=2,
        batch_size=32,
        lr=None,
        frozen_fraction=0.5,
        patch_dropout=0.5,
        jitter=0.0,
    ),
    # The classic fine-tuning recipe, kept as a baseline.
    "finetune-reference": dict(
        pretrained="google/vit-base-patch16-224-in21k",
        image_size=224,
        epochs=30,
        batch_size=32,
        accumulation_steps=4,
        lr=3e-5,
        warmup_fraction=0.0,
        weight_decay=0.05,
        max_grad_norm=1.0,
        label_smoothing=0.1,
        min_crop_area=0.08,
        jitter=0.0,
    ),
    # Short, and trains every block, so that `tools.py sweep` can compare many variants on a CPU.
    "sweep": dict(
        pretrained="timm/vit_tiny_patch16_224.augreg_in21k_ft_in1k",
        image_size=None,
        grid_size=14,
        val_fraction=0.2,
        linear_fit=True,
        epochs=3,
        batch_size=16,
        lr=3e-5,
        label_smoothing=0.0,
        jitter=0.0,
    ),
    # What `make demo` trains: a very small ViT on drawn faces, in folders of its own.
    "demo": dict(
        data_dir="demo/data",
        output_dir="demo/weights",
        pretrained=None,
        image_size=48,
        patch_size=8,
        embed_dim=64,
        depth=3,
        num_heads=2,
        epochs=10,
        batch_size=64,
        accumulation_steps=1,
        lr=2e-3,
    ),
}
