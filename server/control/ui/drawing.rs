//! Draws a graph. Its diagram is a tree of blocks, which is measured from the leaves up and placed from the root down.
//!
//! Work flows *along* the drawing, and branches lie side by side *across* it. Each block is entered and left at the
//! middle of its breadth.

use std::collections::HashMap;
use std::fmt::Write;

use askama::Template;
use askama::filters::HtmlSafe;
use zeroshot_graph::{Diagram, Name, Role};

use super::components::{Badge, Status};

const NODE_HEIGHT: i32 = 52;
const CHARACTER_WIDTH: i32 = 7;
const MAX_LABEL_CHARACTERS: usize = 26;
const STEP_GAP: i32 = 28;
const BRANCH_GAP: i32 = 14;
const FORK: i32 = 26;
const FRAME_PADDING: i32 = 24;
const MARGIN: i32 = 12;

/// What a drawing shows besides the shape of the graph.
#[derive(Default)]
pub struct NodeStates {
    pub nodes: HashMap<Name, NodeState>,
    /// The round that each loop is in.
    pub rounds: HashMap<Name, u64>,
}

#[derive(Clone)]
pub struct NodeState {
    pub badge: Badge,
    pub link: Option<String>,
    /// Whether the badge is from an earlier round.
    pub is_past: bool,
}

impl From<Badge> for NodeState {
    fn from(badge: Badge) -> Self {
        Self { badge, link: None, is_past: false }
    }
}

/// The graph in a horizontal and a vertical layout. The style sheet shows the one that suits the screen.
#[derive(Template)]
#[template(path = "drawing.html")]
pub struct Drawing {
    canvases: [Canvas; 2],
}

impl HtmlSafe for Drawing {}

impl Drawing {
    pub fn new(diagram: &Diagram, states: &NodeStates) -> Self {
        let longest = diagram.work().map(|(name, _)| name.as_str().len()).max().unwrap_or(0);
        let node_width = 56 + CHARACTER_WIDTH * longest.clamp(16, MAX_LABEL_CHARACTERS) as i32;
        let canvases = [false, true].map(|is_vertical| {
            let mut layout = Layout { states, node_width, canvas: Canvas { is_vertical, ..Canvas::default() } };
            let (length, breadth) = layout.measure(diagram);
            layout.place(diagram, MARGIN, MARGIN + breadth / 2);
            (layout.canvas.width, layout.canvas.height) = layout.orient(length + 2 * MARGIN, breadth + 2 * MARGIN);
            layout.canvas
        });
        Self { canvases }
    }
}

#[derive(Default)]
struct Canvas {
    is_vertical: bool,
    width: i32,
    height: i32,
    /// SVG path data.
    lines: String,
    arrowheads: String,
    frames: Vec<Area>,
    captions: Vec<Caption>,
    nodes: Vec<Node>,
}

impl Canvas {
    /// Whether the canvas is still legible when scaled to the narrowest screen that shows it. Otherwise it scrolls.
    fn may_shrink(&self) -> bool {
        self.width <= if self.is_vertical { 600 } else { 1000 }
    }
}

struct Area {
    x: i32,
    y: i32,
    width: i32,
    height: i32,
}

struct Caption {
    area: Area,
    text: String,
    tooltip: String,
    is_current: bool,
}

struct Node {
    area: Area,
    name: Name,
    label: String,
    note: String,
    is_end: bool,
    state: NodeState,
}

struct Layout<'a> {
    states: &'a NodeStates,
    node_width: i32,
    canvas: Canvas,
}

impl Layout<'_> {
    /// Converts a pair of along and across to x and y, or back.
    fn orient(&self, first: i32, second: i32) -> (i32, i32) {
        if self.canvas.is_vertical { (second, first) } else { (first, second) }
    }

    /// Returns the length and the breadth of `diagram`.
    fn measure(&self, diagram: &Diagram) -> (i32, i32) {
        let sizes = Vec::from_iter(diagram.parts().iter().map(|part| self.measure(part)));
        let lengths = sizes.iter().map(|size| size.0);
        let breadths = sizes.iter().map(|size| size.1);
        let longest = lengths.clone().max().unwrap_or(0);
        let broadest = breadths.clone().max().unwrap_or(0);
        let gaps = sizes.len().saturating_sub(1) as i32;
        let (caption_length, caption_breadth) = self.orient(caption_width(&self.caption_of(diagram).0), 20);
        match diagram {
            Diagram::Work { .. } => self.orient(self.node_width, NODE_HEIGHT),
            Diagram::Success { name } => {
                self.orient(caption_width(&shortened(name.as_str(), MAX_LABEL_CHARACTERS)) + 44, 32)
            }
            Diagram::Sequence(_) => (lengths.sum::<i32>() + gaps * STEP_GAP, broadest),
            Diagram::Parallel { .. } | Diagram::Choice(_) => {
                (longest + 2 * FORK + caption_length, breadths.sum::<i32>() + gaps * BRANCH_GAP)
            }
            Diagram::Conditional { .. } => (caption_length + STEP_GAP / 2 + longest, broadest.max(caption_breadth)),
            Diagram::Loop { .. } | Diagram::Map { .. } => {
                (longest.max(caption_length) + 2 * FRAME_PADDING, broadest.max(caption_breadth) + 2 * FRAME_PADDING)
            }
        }
    }

    fn place(&mut self, diagram: &Diagram, start: i32, middle: i32) {
        let (length, breadth) = self.measure(diagram);
        let area = self.area(start, middle, (length, breadth));
        let end = start + length;
        let (text, tooltip) = self.caption_of(diagram);
        let caption_size = self.orient(caption_width(&text), 20);
        let mut caption_area = self.area(start, middle, caption_size);
        let mut is_current = false;
        match diagram {
            Diagram::Work { name, role } => self.node(area, name, Some(*role), (start, middle)),
            Diagram::Success { name } => self.node(area, name, None, (start, middle)),
            Diagram::Sequence(parts) => {
                let mut at = start;
                for (index, part) in parts.iter().enumerate() {
                    let next = at + self.measure(part).0 + if index + 1 < parts.len() { STEP_GAP } else { 0 };
                    self.place_on_line(part, [at, at, next], middle);
                    at = next;
                }
            }
            Diagram::Parallel { branches, .. } | Diagram::Choice(branches) => {
                let join = end - caption_size.0;
                let mut edge = middle - breadth / 2;
                caption_area = self.area(join, middle, caption_size);
                for branch in branches {
                    let breadth = self.measure(branch).1;
                    let lane = edge + breadth / 2;
                    self.line((start, middle), (start + FORK, lane));
                    self.place_on_line(branch, [start + FORK, start + FORK, join - FORK], lane);
                    if has_exit(branch) {
                        self.line((join - FORK, lane), (join, middle));
                        self.line((join, middle), (end, middle));
                    }
                    edge += breadth + BRANCH_GAP;
                }
            }
            Diagram::Conditional { then, .. } => {
                self.place_on_line(then, [start, start + caption_size.0 + STEP_GAP / 2, end], middle)
            }
            Diagram::Loop { body, .. } | Diagram::Map { body, .. } => {
                caption_area = Area { x: area.x + 14, y: area.y - 10, ..caption_area };
                is_current = matches!(diagram, Diagram::Loop { name, .. } if self.states.rounds.contains_key(name));
                self.canvas.frames.push(area);
                self.place_on_line(body, [start, start + FRAME_PADDING, end], middle);
            }
        }
        if !text.is_empty() {
            self.canvas.captions.push(Caption { area: caption_area, text, tooltip, is_current });
        }
    }

    /// Places `diagram` at `start`, on a line that comes from `from` and, unless the run ends there, goes on to `to`.
    fn place_on_line(&mut self, diagram: &Diagram, [from, start, to]: [i32; 3], middle: i32) {
        if from > MARGIN {
            self.line((from, middle), (start, middle));
        }
        self.place(diagram, start, middle);
        if has_exit(diagram) {
            self.line((start + self.measure(diagram).0, middle), (to, middle));
        }
    }

    fn node(&mut self, area: Area, name: &Name, role: Option<Role>, (start, middle): (i32, i32)) {
        if start > MARGIN + FRAME_PADDING {
            let [a, b, c] =
                [(start, middle), (start - 7, middle - 4), (start - 7, middle + 4)].map(|at| self.point(at));
            let _ = write!(self.canvas.arrowheads, "M{a}L{b}L{c}z");
        }
        let unvisited = || {
            NodeState::from(Status::Idle.badge(match role {
                Some(Role::Step) => "step",
                Some(Role::Verifier) => "verifier",
                Some(Role::GitDelivery | Role::CommentDelivery) => "delivery",
                Some(Role::Request) => "request",
                Some(Role::Rule) => "server",
                Some(Role::Conductor) => "conductor",
                None => "success",
            }))
        };
        let state = self.states.nodes.get(name).cloned().unwrap_or_else(unvisited);
        let label = shortened(name.as_str(), MAX_LABEL_CHARACTERS);
        let note = shortened(&state.badge.text, (self.node_width as usize - 46) / 6);
        self.canvas.nodes.push(Node { area, name: name.clone(), label, note, is_end: role.is_none(), state });
    }

    /// Returns the caption of `diagram`, and its tooltip.
    fn caption_of(&self, diagram: &Diagram) -> (String, String) {
        let short = |text: &str| shortened(text, MAX_LABEL_CHARACTERS);
        match diagram {
            Diagram::Parallel { caption, .. } => (short(caption), caption.clone()),
            Diagram::Conditional { summary, condition, .. } => (short(summary), format!("If {condition}")),
            Diagram::Map { over, .. } => (format!("for each of {}", short(over)), format!("For each of {over}")),
            Diagram::Loop { name, limit, until, .. } => {
                let text = match self.states.rounds.get(name) {
                    Some(round) => format!("↻ round {round} of {limit}"),
                    None => format!("↻ up to {limit} rounds"),
                };
                (text, until.as_ref().map_or(name.to_string(), |until| format!("{name}, until {until}")))
            }
            _ => Default::default(),
        }
    }

    fn area(&self, start: i32, middle: i32, (length, breadth): (i32, i32)) -> Area {
        let (x, y) = self.orient(start, middle - breadth / 2);
        let (width, height) = self.orient(length, breadth);
        Area { x, y, width, height }
    }

    fn line(&mut self, from: (i32, i32), to: (i32, i32)) {
        if from != to {
            let bend = from.0 + (to.0 - from.0) * 2 / 5;
            let [a, b, c, d] = [from, (bend, from.1), (from.0, to.1), to].map(|at| self.point(at));
            let _ = write!(self.canvas.lines, "M{a}C{b} {c} {d}");
        }
    }

    fn point(&self, (along, across): (i32, i32)) -> String {
        let (x, y) = self.orient(along, across);
        format!("{x},{y}")
    }
}

/// Whether a run can continue after `diagram`.
fn has_exit(diagram: &Diagram) -> bool {
    match diagram {
        Diagram::Success { .. } => false,
        Diagram::Choice(branches) | Diagram::Parallel { branches, .. } => branches.iter().any(has_exit),
        other => other.parts().last().is_none_or(has_exit),
    }
}

fn caption_width(text: &str) -> i32 {
    match text.chars().count() as i32 {
        0 => 0,
        characters => characters * CHARACTER_WIDTH + 12,
    }
}

fn shortened(text: &str, characters: usize) -> String {
    match text.chars().nth(characters) {
        Some(_) => text.chars().take(characters - 1).chain(['…']).collect(),
        None => text.to_owned(),
    }
}
