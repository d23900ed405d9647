"""Every setting and its default. Edit this file, or pass any setting as a flag: `--batch-size 32`.

Later wins: this file, `--preset NAME`, `--config FILE`, flags.
"""

# ---- The settings that most people touch
data_dir = "data"  # holds train/<class>/ and val/<class>/, or just <class>/, or photos and a CSV
output_dir = "weights"  # where best.pth, last.pth and the report go
pretrained = None  # start from trained weights: a Hugging Face id, a local folder or file, or a best.pth
model = "tiny"  # the size of a model that is trained from scratch: tiny, small or base
image_size = None  # in pixels, a multiple of the patch size; None is 224, or the size of a pretrained best.pth
epochs = 50  # passes over the training photos; 2.5 cuts the third one short
minutes = None  # or give the run a time, and it works out the epochs that fit
batch_size = 64  # photos at a time on each GPU
accumulation_steps = 1  # batches whose gradients are added up for each update
lr = 3e-4  # the peak learning rate; None suits it to the pretrained weights
weight_decay = 0.05  # pulls the weight matrices towards zero, against overfitting
flip = None  # mirror half of the training photos: True or False; None does so unless two classes are mirror images
device = "auto"  # auto takes cuda, else mps, else cpu

# ---- Data
val_fraction = 0.1  # share of each class that is held out when there is no val folder
exclude = None  # files or folders to leave out, such as "*_old.jpg"; put ; between several
labels = None  # a CSV of photos and their labels; None finds one in data_dir; "folders" takes the folders' names
label_column = None  # that table's column of labels, where it has several that could be
group = None  # a column, or a regular expression on the path: each patient or clip stays on one side of the split
rebalance = False  # sample every class equally often
balanced_loss = False  # where classes are imbalanced, make each count equally, with fewer repeats than rebalance
cache_dir = None  # where decoded photos are kept; None is ~/.cache/quickvit
cache_gb = 20.0  # the most that the cache may hold; a larger set streams from its files
workers = None  # processes that decode photos; None is one for each core

# ---- What the model sees
min_crop_area = 0.7  # half of the training views are crops, which cover at least this share of the photo
jitter = 0.2  # brightness, contrast and saturation each vary by up to this share
crop_fraction = None  # None shows the model the whole photo; 0.875 shows it that much of the shorter side, centred
grayscale = False  # take the colour out, in inference too
drop_rows_from = None  # make images this large, then drop rows and columns down to image_size; None resizes smoothly

# ---- The model in detail. Pretrained weights bring their own architecture.
grid_size = None  # another way to give the image size, when image_size is None: patches along each side
stem = None  # "patch" cuts the image into squares; "conv" runs convolutions first, and learns sooner; None is patch
patch_size = None  # None takes it from the model: 16 for tiny, small and base
embed_dim = None  # numbers in each token; None takes it from the model: 192, 384, 768
depth = None  # blocks; None takes it from the model: 12
num_heads = None  # attention heads; None takes it from the model: 3, 6, 12
positions = "waves"  # the position embeddings start as "waves" (sin-cos) or as "random" numbers
position_std = 0.2  # the standard deviation that the position embeddings start with

# ---- The optimiser and its schedule
optimizer = "adamw"  # or "muon", which trains the hidden matrices and leaves the rest to AdamW
warmup_fraction = 0.1  # share of the updates over which the lr climbs, before its cosine fall
hold_fraction = 0.0  # share of the updates for which the lr stays at its peak in between
start_scale = 1.0  # training begins on images this share of image_size, and grows them twice, which saves time
max_grad_norm = 1.0  # gradients are clipped to this norm; None does not clip
val_every = 1  # epochs between validations; the last epoch always has one
seed = 0  # decides the starting weights, the order of the photos and the val split

# ---- Against overfitting
label_smoothing = 0.1  # share of each label that is spread over all the classes
dropout = 0.0  # on the embeddings, the attention weights and the MLP
drop_path = 0.0  # chance that a photo skips a branch of the last block; earlier blocks skip less

# ---- From scratch, quickly (docs/training.md)
auto_size = False  # with minutes: choose the sizes, the augmentation and Muon's lr, except those that a flag sets
whiten_stem = False  # work a conv stem's first layer out from the photos, and do not train it
mirror_view = False  # also run each photo's mirror image, in inference: more accurate, and half as fast

# ---- Fine-tuning (docs/pretrained.md)
auto_tune = False  # choose the image size, epochs, blocks and lr for these photos, except those that you name
linear_fit = False  # first fit the head alone on the frozen backbone, as epoch 0
frozen_fraction = 0.0  # share of the blocks, counted from the input, that is not trained
layer_decay = 1.0  # each block's lr is this share of the next one's, so that the early blocks change least
patch_dropout = 0.0  # share of each training photo's patches that the trained blocks skip, which saves time

# ---- Fewer patches (docs/faster.md)
router = None  # keep only some patches: "saliency" learns which; the others are "ste", "gumbel", "random", "centre"
keep_ratio = 0.5  # share of the patches that a router keeps
router_lr = 3e-4  # the router and the MAE decoder start from nothing, so they have their own peak lr
mae_weight = 0.0  # weight of a second loss, for redrawing the dropped patches; 1.0 is usual, and it falls to a tenth
router_epochs = 0  # first train the router alone, for this long, to pick what the teacher attends to; 5 is usual
teacher = None  # the model that the router learns from, given like pretrained; None is pretrained itself
merge_tokens = 0  # each block merges this many tokens into their closest matches; 13 suits 196 patches
prune_keep = 1.0  # three blocks each keep this share of the tokens, those that CLS attends to most; 0.7 is usual

# ---- This machine and this run
precision = "auto"  # fp32, bf16 or fp16; auto takes bf16 where the hardware has it, else fp16 on cuda, else fp32
compile = "auto"  # torch.compile: on, off, or auto for long runs on cuda; plain also turns off the CUDA graph, to debug
save_minutes = 10.0  # last.pth is saved this often, and after each validation
tensorboard = False  # also log to output_dir/tensorboard

presets = {
    # The classic recipe from scratch, kept as a baseline.
    "reference": dict(
        model="tiny",
        pretrained=None,
        image_size=224,
        crop_fraction=0.875,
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
    # The quickest way that we know to a good model from scratch (docs/training.md). --minutes scales it.
    "speedrun": dict(
        pretrained=None,
        auto_size=True,
        whiten_stem=True,
        mirror_view=True,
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
        grid_size=16,
        val_fraction=0.2,
        linear_fit=True,
        epochs=0,
    ),
    # The best model of your photos. It finds out what they need, and --minutes gives it more time or less.
    "finetune": dict(
        pretrained="timm/vit_small_patch14_dinov2.lvd142m",
        auto_tune=True,
        val_fraction=0.2,
        linear_fit=True,
        layer_decay=0.75,
        balanced_loss=True,
        jitter=0.0,
        val_every=5,
    ),
    # The classic fine-tuning recipe, kept as a baseline.
    "finetune-reference": dict(
        pretrained="google/vit-base-patch16-224-in21k",
        image_size=224,
        crop_fraction=0.875,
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
