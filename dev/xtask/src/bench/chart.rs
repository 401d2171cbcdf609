//! The medians as an SVG bar chart.

use super::race::Timing;

const LABEL_WIDTH: f64 = 120.0;
const LONGEST_BAR: f64 = 440.0;
const ROW_HEIGHT: usize = 30;

pub(super) fn svg(timings: &[Timing]) -> String {
    let slowest = timings
        .iter()
        .map(|timing| timing.median)
        .fold(0.0, f64::max);
    let bar = |(row, Timing { name, median, .. }): (usize, &Timing)| {
        let name = if name == "peer" { "NVIDIA's" } else { name };
        let (top, width) = (40 + row * ROW_HEIGHT, LONGEST_BAR * median / slowest);
        let (colour, baseline) = (
            if name.starts_with("gpukit") {
                "#2a7f62"
            } else {
                "#9aa0a6"
            },
            top + 15,
        );
        format!(
            "<text x=\"{:.0}\" y=\"{baseline}\" text-anchor=\"end\">{name}</text>\
             <rect x=\"{LABEL_WIDTH}\" y=\"{top}\" width=\"{width:.0}\" height=\"20\" fill=\"{colour}\"/>\
             <text x=\"{:.0}\" y=\"{baseline}\">{median:.0} ms</text>\n",
            LABEL_WIDTH - 8.0,
            LABEL_WIDTH + width + 8.0,
        )
    };
    format!(
        "<svg xmlns=\"http://www.w3.org/2000/svg\" width=\"640\" height=\"{}\" font-family=\"sans-serif\" font-size=\"14\">\n\
         <rect width=\"100%\" height=\"100%\" fill=\"white\"/>\n\
         <text x=\"12\" y=\"24\" font-weight=\"bold\">Median time to create a container with two simulated GPUs</text>\n\
         {}</svg>\n",
        44 + timings.len() * ROW_HEIGHT,
        timings.iter().enumerate().map(bar).collect::<String>(),
    )
}
