//! Lays out a graph's figure. It is a tree of blocks, so it is measured upward and placed downward.
//!
//! Work flows *along* the drawing, and branches lie side by side *across* it. Each block is entered and left at the
//! middle of its breadth.

use std::collections::HashMap;
use std::fmt::Write;

use askama::Template;
use askama::filters::HtmlSafe;
use zeroshot_graph::{Diagram, Name, Role};

use super::parts::{Badge, Mark};

const NODE_HEIGHT: i32 = 52;
const CHARACTER_WIDTH: i32 = 7;
const MAX_LABEL_CHARACTERS: usize = 26;
const STEP_GAP: i32 = 28;
const BRANCH_GAP: i32 = 14;
const FORK: i32 = 26;
const FRAME_PADDING: i32 = 24;
const MARGIN: i32 = 12;

/// What is known of a graph beyond its shape.
#[derive(Default)]
pub struct Looks {
    pub nodes: HashMap<Name, Look>,
    /// The round that each loop is in.
    pub rounds: HashMap<Name, u64>,
}

#[derive(Clone)]
pub struct Look {
    pub badge: Badge,
    pub link: Option<String>,
    /// It dates from an earlier round.
    pub is_past: bool,
}

impl From<Badge> for Look {
    fn from(badge: Badge) -> Self {
        Self { badge, link: None, is_past: false }
    }
}

/// The figure both ways. The style sheet shows the one that suits the screen.
#[derive(Template)]
#[template(path = "drawing.html")]
pub struct Drawing {
    sheets: [Sheet; 2],
}

impl HtmlSafe for Drawing {}

impl Drawing {
    pub fn new(figure: &Diagram, looks: &Looks) -> Self {
        let longest = figure.work().map(|(name, _)| name.as_str().len()).max().unwrap_or(0);
        let node_width = 56 + CHARACTER_WIDTH * longest.clamp(16, MAX_LABEL_CHARACTERS) as i32;
        let sheets = [false, true].map(|is_upright| {
            let mut pen = Pen { looks, node_width, sheet: Sheet { is_upright, ..Sheet::default() } };
            let (length, breadth) = pen.measure(figure);
            pen.place(figure, MARGIN, MARGIN + breadth / 2);
            (pen.sheet.width, pen.sheet.height) = pen.turn(length + 2 * MARGIN, breadth + 2 * MARGIN);
            pen.sheet
        });
        Self { sheets }
    }
}

#[derive(Default)]
struct Sheet {
    is_upright: bool,
    width: i32,
    height: i32,
    /// SVG path data.
    lines: String,
    arrowheads: String,
    frames: Vec<Area>,
    captions: Vec<Caption>,
    nodes: Vec<Node>,
}

impl Sheet {
    /// Whether it can still be read when it is fitted to the narrowest screen that shows it. Otherwise it scrolls.
    fn may_shrink(&self) -> bool {
        self.width <= if self.is_upright { 600 } else { 1000 }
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
    in_full: String,
    is_current: bool,
}

struct Node {
    area: Area,
    name: Name,
    label: String,
    note: String,
    is_end: bool,
    look: Look,
}

struct Pen<'a> {
    looks: &'a Looks,
    node_width: i32,
    sheet: Sheet,
}

impl Pen<'_> {
    /// From along and across to x and y, or back.
    fn turn(&self, first: i32, second: i32) -> (i32, i32) {
        if self.sheet.is_upright { (second, first) } else { (first, second) }
    }

    /// Its length and its breadth.
    fn measure(&self, figure: &Diagram) -> (i32, i32) {
        let sizes = Vec::from_iter(figure.parts().iter().map(|part| self.measure(part)));
        let (lengths, breadths) = (sizes.iter().map(|size| size.0), sizes.iter().map(|size| size.1));
        let (longest, broadest) = (lengths.clone().max().unwrap_or(0), breadths.clone().max().unwrap_or(0));
        let gaps = sizes.len().saturating_sub(1) as i32;
        let (caption_length, caption_breadth) = self.turn(caption_width(&self.caption_of(figure).0), 20);
        match figure {
            Diagram::Work { .. } => self.turn(self.node_width, NODE_HEIGHT),
            Diagram::Success { name } => {
                self.turn(caption_width(&shortened(name.as_str(), MAX_LABEL_CHARACTERS)) + 44, 32)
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

    fn place(&mut self, figure: &Diagram, start: i32, middle: i32) {
        let (length, breadth) = self.measure(figure);
        let (area, end) = (self.area(start, middle, (length, breadth)), start + length);
        let (text, in_full) = self.caption_of(figure);
        let caption_size = self.turn(caption_width(&text), 20);
        let mut caption_area = self.area(start, middle, caption_size);
        let mut is_current = false;
        match figure {
            Diagram::Work { name, role } => self.node(area, name, Some(*role), (start, middle)),
            Diagram::Success { name } => self.node(area, name, None, (start, middle)),
            Diagram::Sequence(parts) => {
                let mut at = start;
                for (index, part) in parts.iter().enumerate() {
                    let next = at + self.measure(part).0 + if index + 1 < parts.len() { STEP_GAP } else { 0 };
                    self.lead(part, [at, at, next], middle);
                    at = next;
                }
            }
            Diagram::Parallel { branches, .. } | Diagram::Choice(branches) => {
                let (join, mut edge) = (end - caption_size.0, middle - breadth / 2);
                caption_area = self.area(join, middle, caption_size);
                for branch in branches {
                    let breadth = self.measure(branch).1;
                    let lane = edge + breadth / 2;
                    self.line((start, middle), (start + FORK, lane));
                    self.lead(branch, [start + FORK, start + FORK, join - FORK], lane);
                    if goes_on(branch) {
                        self.line((join - FORK, lane), (join, middle));
                        self.line((join, middle), (end, middle));
                    }
                    edge += breadth + BRANCH_GAP;
                }
            }
            Diagram::Conditional { then, .. } => {
                self.lead(then, [start, start + caption_size.0 + STEP_GAP / 2, end], middle)
            }
            Diagram::Loop { body, .. } | Diagram::Map { body, .. } => {
                caption_area = Area { x: area.x + 14, y: area.y - 10, ..caption_area };
                is_current = matches!(figure, Diagram::Loop { name, .. } if self.looks.rounds.contains_key(name));
                self.sheet.frames.push(area);
                self.lead(body, [start, start + FRAME_PADDING, end], middle);
            }
        }
        if !text.is_empty() {
            self.sheet.captions.push(Caption { area: caption_area, text, in_full, is_current });
        }
    }

    /// Places `figure` at `start`, on a line that comes from `from` and, unless the run ends there, goes on to `to`.
    fn lead(&mut self, figure: &Diagram, [from, start, to]: [i32; 3], middle: i32) {
        if from > MARGIN {
            self.line((from, middle), (start, middle));
        }
        self.place(figure, start, middle);
        if goes_on(figure) {
            self.line((start + self.measure(figure).0, middle), (to, middle));
        }
    }

    fn node(&mut self, area: Area, name: &Name, role: Option<Role>, (start, middle): (i32, i32)) {
        if start > MARGIN + FRAME_PADDING {
            let [a, b, c] =
                [(start, middle), (start - 7, middle - 4), (start - 7, middle + 4)].map(|at| self.point(at));
            let _ = write!(self.sheet.arrowheads, "M{a}L{b}L{c}z");
        }
        let unvisited = || {
            Look::from(Mark::Idle.saying(match role {
                Some(Role::Step) => "step",
                Some(Role::Verifier) => "verifier",
                Some(Role::GitDelivery | Role::CommentDelivery) => "delivery",
                None => "success",
            }))
        };
        let look = self.looks.nodes.get(name).cloned().unwrap_or_else(unvisited);
        let label = shortened(name.as_str(), MAX_LABEL_CHARACTERS);
        let note = shortened(&look.badge.words, (self.node_width as usize - 46) / 6);
        self.sheet.nodes.push(Node { area, name: name.clone(), label, note, is_end: role.is_none(), look });
    }

    /// What is written beside a figure, and the same in full.
    fn caption_of(&self, figure: &Diagram) -> (String, String) {
        let spec = |text: &str| shortened(text, MAX_LABEL_CHARACTERS);
        match figure {
            Diagram::Parallel { caption, .. } => (spec(caption), caption.clone()),
            Diagram::Conditional { summary, condition, .. } => (spec(summary), format!("If {condition}")),
            Diagram::Map { over, .. } => (format!("for each of {}", spec(over)), format!("For each of {over}")),
            Diagram::Loop { name, limit, until, .. } => {
                let text = match self.looks.rounds.get(name) {
                    Some(round) => format!("↻ round {round} of {limit}"),
                    None => format!("↻ up to {limit} rounds"),
                };
                (text, until.as_ref().map_or(name.to_string(), |until| format!("{name}, until {until}")))
            }
            _ => Default::default(),
        }
    }

    fn area(&self, start: i32, middle: i32, (length, breadth): (i32, i32)) -> Area {
        let ((x, y), (width, height)) = (self.turn(start, middle - breadth / 2), self.turn(length, breadth));
        Area { x, y, width, height }
    }

    fn line(&mut self, from: (i32, i32), to: (i32, i32)) {
        if from != to {
            let bend = from.0 + (to.0 - from.0) * 2 / 5;
            let [a, b, c, d] = [from, (bend, from.1), (from.0, to.1), to].map(|at| self.point(at));
            let _ = write!(self.sheet.lines, "M{a}C{b} {c} {d}");
        }
    }

    fn point(&self, (along, across): (i32, i32)) -> String {
        let (x, y) = self.turn(along, across);
        format!("{x},{y}")
    }
}

/// Whether anything can follow it.
fn goes_on(figure: &Diagram) -> bool {
    match figure {
        Diagram::Success { .. } => false,
        Diagram::Choice(branches) | Diagram::Parallel { branches, .. } => branches.iter().any(goes_on),
        other => other.parts().last().is_none_or(goes_on),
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
