"""Layouts of the built-in datasets, so that their models predict and export like any other."""

from fedflock_common.data.datasets import DATASETS, Dataset
from fedflock_common.data.own_data.description import Kind
from fedflock_common.data.own_data.layout import Feature, Layout

# The publishers' names, as torchvision, medmnist and scikit-learn list them.
# The classes of the other datasets are numbers, or are named in their files.
_ORGANS = (
    "bladder; femur-left; femur-right; heart; kidney-left; kidney-right; liver; lung-left; "
    "lung-right; pancreas; spleen"
)
_CLASSES = {
    "fashion": (
        "T-shirt/top; Trouser; Pullover; Dress; Coat; Sandal; Shirt; Sneaker; Bag; Ankle boot"
    ),
    "har": "walking; walking upstairs; walking downstairs; sitting; standing; laying",
    "cifar10": "airplane; automobile; bird; cat; deer; dog; frog; horse; ship; truck",
    "cifar100": (
        "apple; aquarium_fish; baby; bear; beaver; bed; bee; beetle; bicycle; bottle; bowl; "
        "boy; bridge; bus; butterfly; camel; can; castle; caterpillar; cattle; chair; "
        "chimpanzee; clock; cloud; cockroach; couch; crab; crocodile; cup; dinosaur; dolphin; "
        "elephant; flatfish; forest; fox; girl; hamster; house; kangaroo; keyboard; lamp; "
        "lawn_mower; leopard; lion; lizard; lobster; man; maple_tree; motorcycle; mountain; "
        "mouse; mushroom; oak_tree; orange; orchid; otter; palm_tree; pear; pickup_truck; "
        "pine_tree; plain; plate; poppy; porcupine; possum; rabbit; raccoon; ray; road; rocket;"
        " rose; sea; seal; shark; shrew; skunk; skyscraper; snail; snake; spider; squirrel; "
        "streetcar; sunflower; sweet_pepper; table; tank; telephone; television; tiger; "
        "tractor; train; trout; tulip; turtle; wardrobe; whale; willow_tree; wolf; woman; worm"
    ),
    "iris": "setosa; versicolor; virginica",
    "wine": "class_0; class_1; class_2",
    "breast-cancer": "malignant; benign",
    "pneumonia": "normal; pneumonia",
    "path": (
        "adipose; background; debris; lymphocytes; mucus; smooth muscle; normal colon mucosa; "
        "cancer-associated stroma; colorectal adenocarcinoma epithelium"
    ),
    "derma": (
        "actinic keratoses and intraepithelial carcinoma; basal cell carcinoma; benign "
        "keratosis-like lesions; dermatofibroma; melanoma; melanocytic nevi; vascular lesions"
    ),
    "oct": "choroidal neovascularization; diabetic macular edema; drusen; normal",
    "breast": "malignant; normal, benign",
    "blood": (
        "basophil; eosinophil; erythroblast; immature granulocytes(myelocytes, metamyelocytes "
        "and promyelocytes); lymphocyte; monocyte; neutrophil; platelet"
    ),
    "tissue": (
        "Collecting Duct, Connecting Tubule; Distal Convoluted Tubule; Glomerular endothelial "
        "cells; Interstitial endothelial cells; Leukocytes; Podocytes; Proximal Tubule "
        "Segments; Thick Ascending Limb"
    ),
    "organa": _ORGANS,
    "organc": _ORGANS,
    "organs": _ORGANS,
}
_NUCLEUS = (
    "radius; texture; perimeter; area; smoothness; compactness; concavity; concave points; "
    "symmetry; fractal dimension"
)
_COLUMNS = {
    "iris": "sepal length (cm); sepal width (cm); petal length (cm); petal width (cm)",
    "wine": (
        "alcohol; malic_acid; ash; alcalinity_of_ash; magnesium; total_phenols; flavanoids; "
        "nonflavanoid_phenols; proanthocyanins; color_intensity; hue; "
        "od280/od315_of_diluted_wines; proline"
    ),
    "breast-cancer": "; ".join(
        form.format(measure)
        for form in ("mean {}", "{} error", "worst {}")
        for measure in _NUCLEUS.split("; ")
    ),
}


def builtin_layout(name: str, dataset: Dataset) -> Layout:
    info, scaling = DATASETS[name], dataset.train.scaling
    columns = _COLUMNS[name].split("; ") if name in _COLUMNS else []
    classes = _CLASSES[name].split("; ") if name in _CLASSES else dataset.classes
    # The pixels of `digits` count from 0 to 16, so an image file would be misread.
    is_images = len(info.shape) == 3 and name != "digits"
    kind: Kind = "table" if columns else "images" if is_images else "array"
    return Layout(
        kind=kind,
        shape=info.shape,
        classes=tuple(classes or map(str, range(info.classes))),
        columns=tuple(Feature(name=column) for column in columns),
        mean=tuple(scaling.mean.ravel().tolist()),
        deviation=tuple(scaling.deviation.ravel().tolist()),
    )
