"""Two hundred different short chat prompts. Of each ten, one is in Hindi, one in Marathi and one in Hinglish."""

_ENGLISH_TOPICS = (
    "the monsoon, compound interest, vaccines, solar panels, chess, inflation, photosynthesis, cricket, black holes, "
    "crop rotation, encryption, earthquakes, meditation, electric cars, the internet, yeast, recycling, tides, "
    "credit scores, antibiotics"
)
_ENGLISH = (
    "Explain {} to a child.",
    "Give three facts about {}.",
    "Write a short poem about {}.",
    "What do people get wrong about {}?",
    "Why should I learn about {}?",
    "Write a quiz question about {}.",
    "Summarize the history of {}.",
)
_OTHERS = (
    (("{} के बारे में बताइए।", "{} पर कविता लिखिए।"), "योग बारिश चाय क्रिकेट खेती संगीत नदी दिवाली रेल हिमालय"),
    (("{} म्हणजे काय?", "{} या विषयावर लिहा."), "पाऊस शेती संगीत किल्ला नदी कबड्डी लावणी मोदक वारी सह्याद्री"),
    (
        ("Yaar, {} ke baare mein kuch batao.", "Mujhe {} simple words mein samjhao."),
        "UPI yoga budgeting cricket coding biryani insurance traffic startups Bollywood",
    ),
)

SYSTEM_PROMPT = (
    "You are the study assistant of a public library. Readers of all ages write to you from the library's website, "
    "often on a phone, so keep each answer short and put the most useful point first. Answer in the language of the "
    "question, which may be English, Hindi, Marathi or a mix of them. Use plain words, and explain any technical term "
    "the first time that you use it. When a question has a factual answer, give it directly; when you are not sure, "
    "say so, and suggest what kind of book would settle it. Never invent a title, an author or a quotation. For "
    "questions about health, law or money, give general information and advise the reader to consult a professional. "
    "Do not ask for personal details. The library is open from nine to seven on every day but Monday, and a member "
    "may borrow six books for three weeks."
)


def _prompt(index: int) -> str:
    ten, place = divmod(index, 10)
    if place % 3 != 2:
        form = place - (place + 1) // 3
        return _ENGLISH[form].format(_ENGLISH_TOPICS.split(", ")[(ten + 3 * form) % 20])
    forms, topics = _OTHERS[place // 3]
    return forms[ten % 2].format(topics.split()[(ten + ten // 10) % 10])


PROMPTS = tuple(map(_prompt, range(200)))
