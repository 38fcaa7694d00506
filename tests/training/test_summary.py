"""The summary that a run prints before its first step."""

from tests.support.runs import reference_settings, train, write_conversations


def test_a_vision_recipe_with_no_image_gets_a_warning_row(tmp_path):
    data = write_conversations(tmp_path / "a\nforged\tline.jsonl", [["Hello", "Hi."]])
    settings = reference_settings("glm-4v", "lora") | {"data.train": data, "train.steps": 1}
    said = train(tmp_path / "run", settings, ranks=1)
    assert "\nwarning    NO IMAGES" in said
    assert said.count("forged") == said.count(r"a\nforged\tline") > 0
