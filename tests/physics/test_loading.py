"""The keywords of `physics.load`, and the models and arguments that it rejects."""

import copy
import sys

import jax
import mujoco
import numpy as np
import pytest

from jaxpg import physics
from jaxpg.envs.robots import read_model
from tests.helpers.mujoco_reference import (
    compute_relative_errors,
    compute_step_errors,
    make_body_xml,
    make_model,
    step_in_jaxpg,
    step_in_mujoco,
)
from tests.helpers.random_models import make_random_states

FREE_BODY, HINGED_BODY = make_body_xml(), make_body_xml(joint="")
TENDON = '<tendon><fixed name="t" {}><joint joint="j" coef="1"/></fixed></tendon>'
# Words of each error message, and the arguments of `make_model` that cause it.
UNSUPPORTED_MODELS = {
    "ball joints": (make_body_xml(joint='type="ball"'),),
    "box geoms": (make_body_xml(geom='type="box"'),),
    "cylinder geoms": (make_body_xml(geom='type="cylinder"'),),
    "condim 6": (make_body_xml(geom='condim="6"'),),
    "frictionloss": (make_body_xml(joint='frictionloss="1"'),),
    "polynomial joint damping": (make_body_xml(joint='damping="1 2"'),),
    "actuatorfrcrange": (make_body_xml(joint='actuatorfrcrange="-1 1"'),),
    "fluidshape": (make_body_xml(joint="", geom='fluidshape="ellipsoid"'),),
    "adhesion": (make_body_xml(joint="", geom='adhesion="1"'),),
    "negative contact gap": (make_body_xml(joint="", geom='gap="-0.01"'),),
    "gravcomp": (FREE_BODY.replace("<body", '<body gravcomp="1"'),),
    "mocap": (FREE_BODY + '<body mocap="true"/>',),
    "without joints": ("",),
    "implicitfast integrator": (FREE_BODY, '<option integrator="implicitfast"/>'),
    "elliptic": (FREE_BODY, '<option cone="elliptic"/>'),
    "noslip": (FREE_BODY, '<option noslip_iterations="2"/>'),
    "wind": (FREE_BODY, '<option wind="1 0 0"/>'),
    "solmix": (FREE_BODY, '<option solmix="series"/>'),
    "flag refsafe disabled": (FREE_BODY, '<option><flag refsafe="disable"/></option>'),
    "flag override": (FREE_BODY, '<option><flag override="enable"/></option>'),
    "equality": (HINGED_BODY, "", '<equality><joint joint1="j"/></equality>'),
    "tendon stiffness": (HINGED_BODY, "", TENDON.format('stiffness="1"')),
    "tendon limits": (HINGED_BODY, "", TENDON.format('range="0 1"')),
    "tendon transmission": (
        HINGED_BODY,
        "",
        TENDON.format("") + '<actuator><motor tendon="t"/></actuator>',
    ),
    "position": (HINGED_BODY, "", '<actuator><position joint="j"/></actuator>'),
    "dyntype": (HINGED_BODY, "", '<actuator><general joint="j" dyntype="filter"/></actuator>'),
}


def test_concrete_and_traced_keywords_match_edited_model():
    m = read_model("hopper.xml")
    edited_model, states = copy.copy(m), make_random_states(m, 100, qpos_std=0.4)
    edited_model.opt.gravity[2] = -4
    edited_model.geom_friction[:, 0] *= 0.3
    edited_model.body("foot").mass[:] *= 5
    edited_model.body("foot").inertia[:] *= 5
    assert np.quantile(compute_step_errors(edited_model, states, physics.load(m)), 0.9) > 0.1
    _, qvel_without_set_const = step_in_mujoco(edited_model, states)
    mujoco.mj_setConst(edited_model, mujoco.MjData(edited_model))
    _, expected = step_in_mujoco(edited_model, states)

    def step(gravity, mass, friction):
        world = physics.load(m, gravity=gravity, mass_scale={"foot": mass}, friction_scale=friction)
        _, qvel = step_in_jaxpg(world, states)
        return qvel

    for actual in (step(4.0, 5.0, 0.3), jax.jit(step)(4.0, 5.0, 0.3)):
        assert compute_relative_errors(actual, expected).max() < 1e-3
        assert compute_relative_errors(actual, qvel_without_set_const).max() > 1e-3
    assert m.opt.gravity[2] == -9.81


@pytest.mark.parametrize("feature", UNSUPPORTED_MODELS)
def test_load_rejects_unsupported_feature_by_name(feature):
    with pytest.raises(ValueError, match=f"{feature}.*MJX"):
        physics.load(make_model(*UNSUPPORTED_MODELS[feature]))


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"mass_scale": {"b": 2}}, "unknown body 'b'"),
        ({"mass_scale": {"world": 2}}, "unknown body 'world'"),
        ({"mass_scale": 0}, "mass_scale must be positive"),
        ({"gravity": [0, 0, -9]}, "gravity must be a scalar"),
        ({"friction_scale": 2}, "friction_scale=2 would change nothing"),
    ],
)
def test_load_rejects_invalid_keyword(keywords, message):
    with pytest.raises(ValueError, match=message):
        physics.load(make_model(FREE_BODY, floor=""), **keywords)


def test_load_rejects_path_as_model():
    with pytest.raises(TypeError, match="from_xml_path"):
        physics.load("robot.xml")


def test_load_without_mujoco_names_the_extra(monkeypatch):
    m = make_model(FREE_BODY)
    monkeypatch.setitem(sys.modules, "mujoco", None)
    with pytest.raises(ImportError, match=r'pip install "jaxpg\[mujoco\]"'):
        physics.load(m)
