"""What simulated users type: a topic, words that reveal the intent, and later a refinement."""

import numpy as np

_TOPICS = {
    "en": "sourdough,guitar,marathon,kitten,volcano,espresso,origami,skateboard,telescope,"
    "lasagna,bonsai,drone,chess,surfing,pottery,camping,violin,aquarium,mortgage,football,"
    "sneakers,dumplings,motorbike,knitting,karaoke,sailing,robotics,cheesecake,hamster,juggling,"
    "calligraphy,snowboard,barbecue,piano,tomatoes,headphones,basketball,parrot,woodwork,yoga",
    "zh": "红烧肉,马拉松,羽毛球,小提琴,望远镜,无人机,热带鱼,摩托车,冰淇淋,太极拳,手风琴,小笼包,"
    "向日葵,自行车,乒乓球,机器人,麻辣烫,水彩画,普洱茶,大熊猫,滑雪板,电吉他,三明治,照相机,"
    "跆拳道,金毛犬,洗衣机,葡萄酒,牛肉面,游泳池,高尔夫,紫砂壶,仙人掌,电动车,酸菜鱼,黑巧克力,"
    "青花瓷,架子鼓,蓝牙耳机,多肉植物",
}
_QUALIFIERS = {
    "en": ",winter,budget,vintage,tiny,giant,italian,indoor,family,urban,classic,nordic,weekend,"
    "tropical,electric,homemade,midnight,student,alpine,coastal,modern,rustic,royal,pocket",
    "zh": ",冬季,平价,复古,迷你,超大,四川,室内,家庭,城市,经典,北欧,周末,南方,智能,自制,深夜,"
    "学生,高山,海边,现代,农村,宫廷,便携",
}
# One row per intent, in the order of `world.INTENTS`.
_TEMPLATES = {
    "en": (
        ("funny {}", "{} fails", "{} meme", "cute {} clip"),
        ("{} tutorial", "learn {}", "{} step by step", "{} lesson"),
        ("{} official site", "{} price", "{} near me", "{} login"),
        ("{} documentary", "{} full episode", "{} livestream", "{} movie"),
        ("{} review", "{} comparison", "best {} tested", "is {} worth it"),
    ),
    "zh": (
        ("搞笑{}", "{}名场面", "{}表情包", "{}爆笑瞬间"),
        ("{}教程", "{}入门课", "{}详细步骤", "怎么学{}"),
        ("{}官网", "{}多少钱", "附近的{}", "{}客服电话"),
        ("{}纪录片", "{}全集", "{}直播回放", "{}大电影"),
        ("{}测评", "{}对比", "{}哪个好", "{}值得买吗"),
    ),
}
_REFINEMENTS = {
    "en": ("", " new", " hd", " english", " 2025", " popular", " top rated"),
    "zh": ("", "最新", "高清", "中文", "2025", "热门", "推荐"),
}

TOPICS = len(_TOPICS["en"].split(","))
QUALIFIERS = len(_QUALIFIERS["en"].split(","))
TEMPLATES = len(_TEMPLATES["en"][0])
REFINEMENTS = len(_REFINEMENTS["en"])

_TOPIC_WORDS = {language: words.split(",") for language, words in _TOPICS.items()}
_QUALIFIER_WORDS = {language: words.split(",") for language, words in _QUALIFIERS.items()}


def format_queries(chinese: np.ndarray, needs: np.ndarray, attempts: np.ndarray) -> list[str]:
    """Return a query per need. `needs` has the columns intent, topic, qualifier and template."""
    texts = []
    for is_chinese, need, attempt in zip(chinese.tolist(), needs.tolist(), attempts, strict=True):
        intent, topic, qualifier, template = need
        language, space = ("zh", "") if is_chinese else ("en", " ")
        subject = _QUALIFIER_WORDS[language][qualifier] + space + _TOPIC_WORDS[language][topic]
        text = _TEMPLATES[language][intent][template].format(subject.strip())
        texts.append(text + _REFINEMENTS[language][attempt % REFINEMENTS])
    return texts


def sample_zipf(count: int, size: int, rng: np.random.Generator) -> np.ndarray:
    """Return `size` indices below `count`, each with a probability of 1 / rank, normalised."""
    shares = 1 / np.arange(1, count + 1)
    return rng.choice(count, size, p=shares / shares.sum())
